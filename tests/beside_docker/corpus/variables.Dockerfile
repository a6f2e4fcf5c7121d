# flags: --build-arg=GIVEN=given --build-arg=OUTER=outer --build-arg=http_proxy=http://proxy.test --build-arg=UNUSED=1
ARG IMAGES
ARG BASE=plain TAG="1"
ARG OUTER=default HIDDEN=hidden
FROM --platform=$BUILDPLATFORM ${IMAGES}/${BASE}:$TAG AS first
ARG OF_THE_PARENT=parent
ENV LATER=env

FROM first
ARG TARGETOS TARGETARCH TARGETPLATFORM TARGETVARIANT
ARG GIVEN=default OUTER UNSET
ARG DERIVED=${GIVEN}-more
ARG LATER=arg EARLIER=arg
ENV EARLIER=env FROM_ARG=$GIVEN UNSEEN="<$HIDDEN>"
ENV OLD form with  spaces and "quotes"
ENV A=1 B=$A C='$A' D=\$A E="x y" F=x\ y
ENV A=2 G=$A H=${NONE:-fallback} I=${A:+set} J=${NONE+set} PATH=/new:$PATH
WORKDIR /$GIVEN/${NONE:-sub}
RUN env | sort >env
COPY ${NONE:-data} $DERIVED
LABEL "quoted key"="$GIVEN" plain=$E multi="a \
b"

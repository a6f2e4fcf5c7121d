# flags: --secret=id=key,src=CONTEXT/private --secret=id=other,src=CONTEXT/data
ARG IMAGES
FROM $IMAGES/plain:1 AS tools
RUN echo tool >/opt/tool

FROM $IMAGES/plain:1
WORKDIR /out
RUN --mount=target=/in/here --mount=source=data,target=file --mount=from=tools,source=/opt,target=/home \
    cat /in/here/src/main.c file /home/tool >bound; ls /home >>bound; stat -c '%u %a' /in/here/private >>bound
RUN --mount=source=src,target=/opt,rw touch /opt/dropped
RUN --mount=type=cache,target=/var/cache/a --mount=type=tmpfs,target=/app touch /var/cache/a/kept /app/dropped
RUN --mount=type=cache,id=/var/cache/a,target=/again --mount=type=cache,target=/own,uid=5,mode=700 \
    ls /again >cached; stat -c '%u %a' /own >>cached
RUN --mount=type=secret,id=key --mount=type=secret,id=other,target=/root/.netrc --mount=type=secret,id=absent \
    --mount=type=ssh cat /run/secrets/key /root/.netrc >secrets; stat -Lc '%u %a' /run/secrets/key >>secrets

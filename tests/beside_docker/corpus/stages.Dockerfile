# flags: --target=Wanted
ARG IMAGES
FROM $IMAGES/plain:1 AS make
RUN mkdir -m 710 /made && cd /made && echo one >one && ln one two && ln -s /made/one link && mkfifo pipe \
    && chown -h 5:6 . one link && chmod 2750 one

FROM $IMAGES/plain:1 AS unused
RUN false

FROM scratch AS bare
COPY data /

FROM $IMAGES/configured:1 AS image

FROM $IMAGES/plain:1 AS wanted
COPY --from=make /made /kept
COPY --from=0 --chown=ann made/link /followed
COPY --from=MAKE /etc /their-etc
COPY --from=bare / /whole
COPY --from=image /opt /home /from-image/

FROM wanted
RUN false

# escape=`
arg IMAGES
from $IMAGES/onbuild:1 as parent
onbuild run touch /by-the-parent
onbuild env ALSO=yes

From parent
maintainer The aenv project
ENV PORT=8080 `
    BACKSLASH=a\b
EXPOSE $PORT 53/UDP 7000-7002/tcp
VOLUME /one /two
VOLUME ["/with space"]
RUN mkdir /one && touch /one/kept
STOPSIGNAL SIGUSR1
HEALTHCHECK --interval=1m30s --timeout=500ms --start-period=2s --start-interval=1s --retries=5 CMD test -e /
ONBUILD COPY . /later
CMD ["first"]
CMD ["false", "$PORT"]
ENTRYPOINT []

# One image for every service. From the checkout: docker build -f deploy/Dockerfile -t aenv .
# BASE is Debian 12 or later, or Ubuntu 24.04 or later.
ARG BASE=debian:bookworm-slim
FROM $BASE

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates e2fsprogs iproute2 iptables mmdebstrap nftables python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/aenv \
    && useradd --system --uid 900 --home-dir /var/lib/aenv aenv \
    && install -d -o aenv -g aenv -m 700 /var/lib/aenv

COPY . /usr/src/aenv
RUN /opt/aenv/bin/pip install --no-cache-dir --constraint /usr/src/aenv/requirements.txt /usr/src/aenv

ENV PATH=/opt/aenv/bin:$PATH \
    AENV_HOME=/var/lib/aenv \
    AENV_GATEWAY_LISTEN=0.0.0.0:8080
EXPOSE 8080
ENTRYPOINT ["tini", "--", "/usr/src/aenv/deploy/entrypoint.sh"]
CMD ["up"]

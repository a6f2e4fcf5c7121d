ARG IMAGES
FROM $IMAGES/plain:1
ARG WHO=ann
COPY --chown=$WHO src /by-name/new/
COPY --chown=ann:wheel data /with-group/new/
COPY --chown=42 data /by-number
COPY --chown=42:staff --chmod=640 src/lib /app/
COPY --chmod=4711 <<EOT /document
text
EOT
RUN chmod 1777 /app
USER ann:wheel
WORKDIR /made/for/group
RUN id >/app/group
USER 4242
RUN id >/app/number; echo $HOME >>/app/number
USER 1001
RUN id >/app/known; echo $HOME >>/app/known

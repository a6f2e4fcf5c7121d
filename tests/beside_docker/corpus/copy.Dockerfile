ARG IMAGES
FROM $IMAGES/plain:1
USER ann
COPY . /all
COPY src/* /spilled/
COPY data /file/renamed
COPY ["a b.txt", "café.txt", "x[[]1].txt", "/names/"]
COPY link srclink /followed/
COPY s?ript.* none* priv[a-z]te /wild/
COPY data /app
COPY src /home/ann/
COPY ../../data /src/./lib/../main.c /outside/
COPY srclink/lib/one.c /bin/
COPY data /app/src/lib/one.c
COPY script.sh /app/data
WORKDIR /work/below
COPY data ../above
COPY --link src/lib linked
COPY <<EOT <<'RAW' /documents/
$PATH "quotes"
EOT
$PATH
RAW
COPY src/lib /lib64/../through-a-link/
COPY src /lib

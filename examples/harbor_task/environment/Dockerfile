# On aenv this name is the template `base`, so nothing is pulled.
FROM e2bdev/base
WORKDIR /app
COPY sales.csv .

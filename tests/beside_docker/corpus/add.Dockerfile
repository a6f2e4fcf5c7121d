ARG IMAGES
FROM $IMAGES/plain:1
ADD pack.tar.gz /opt/
ADD pack.tar /plain
ADD pack.tar.bz2 pack.txz /twice/
ADD pack.zst /zstd/
ADD fake.tar.gz text.gz data src /not-archives/
COPY pack.tar.gz /copied/

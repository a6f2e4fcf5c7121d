ARG IMAGES
FROM $IMAGES/configured:1
COPY data .
RUN id >id; pwd >pwd; umask >umask; env | sort >env
WORKDIR made/by/ann
LABEL replaced=file
EXPOSE 80
# It drops the base's command.
ENTRYPOINT ["/bin/false"]

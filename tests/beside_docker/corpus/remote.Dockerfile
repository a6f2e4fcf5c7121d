ARG IMAGES
FROM $IMAGES/plain:1
ARG WEB GIT COMMIT CHECKSUM
ADD $WEB/pack.tar.gz?query=1 /fetched/
ADD --checksum=$CHECKSUM --chown=ann --chmod=755 $WEB/data /fetched/renamed
ADD $GIT/project.git /newest
ADD $GIT/project.git#v1:docs /docs/
ADD --keep-git-dir $GIT/project.git#$COMMIT /kept
RUN cp /kept/.git/HEAD /head && rm -r /kept/.git && wget -O /reached $WEB/data && touch /reached

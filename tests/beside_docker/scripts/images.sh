docker pull -q "$IMAGE"
fails docker pull -q "${IMAGE%:*}:missing" 2>/dev/null
fails docker image inspect made:1
cat >Dockerfile <<END
FROM $IMAGE AS first
ARG WORD=default
RUN echo \$WORD >/word
FROM $IMAGE
COPY --from=first /word /word
COPY . /context
ENV FROM_IMAGE=1
WORKDIR /context
USER 1000
EXPOSE 80
LABEL made=here
ENTRYPOINT ["cat"]
CMD ["/word"]
END
touch wanted secret
printf 'secret\nDockerfile\n' >.dockerignore
exec 3>&2 2> >(grep -v -e DEPRECATED -e DOCKER_BUILDKIT -e environment-variable -e '^$' >&3)

docker build -q -t made:1 -t made:also --build-arg WORD=given --label more=yes .
docker run --rm made:1
docker run --rm --entrypoint sh made:also -c 'id -u; ls -A; echo $FROM_IMAGE'
config='{{.Config.User}} {{.Config.WorkingDir}} {{.Config.Entrypoint}} {{.Config.Cmd}} {{.Config.ExposedPorts}}'
docker image inspect -f "$config {{.Config.Labels}} {{.Os}}/{{.Architecture}} {{.RepoTags}}" made:1
docker run --rm "$(docker build -q --target first .)" cat /word
docker run --rm "$(printf 'FROM made:1\nCMD ["/etc/group"]' | docker build -q -)"
printf 'FROM made:1\nCOPY . /other' >../outside
docker run --rm --entrypoint ls "$(docker build -q -f ../outside .)" -A /other
docker run --rm --entrypoint ls "$(docker build -q --compress -f ../outside .)" -A /other
fails docker build -q - <<<"FROM $IMAGE"$'\nRUN exit 4' 2>/dev/null

docker tag made:1 some/where:2
test "$(docker images -q made:1)" = "$(docker images -q some/where)"
docker images --format '{{.Repository}}:{{.Tag}}' made | sort
docker rmi made:also

docker run --name changed -u 0 -e 'ADDED=$x "y"' --entrypoint touch some/where:2 /new
docker commit -c 'ENTRYPOINT ["env"]' -c 'CMD ["ls", "/new"]' changed kept:1
docker run --rm kept:1
docker run --rm kept:1 sh -c 'echo "$ADDED" $FROM_IMAGE; id -u; pwd'
docker rmi some/where:2
docker create --name user kept:1
fails docker rmi kept:1
docker rm user changed
docker rmi kept:1 made:1 | grep Untagged
fails docker rmi kept:1

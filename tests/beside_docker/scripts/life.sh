docker pull -q "$IMAGE"
state() { docker inspect -f '{{.Name}} {{.State.Status}} {{.State.Running}} {{.State.ExitCode}}' "$@"; }

docker create --name one --label role=first "$IMAGE" sh -c '
    trap "echo bye; exit 5" TERM; trap "echo poked" USR1
    echo run >>/runs; wc -l </runs; echo warning >&2
    while :; do sleep 0.1; done'
state one
fails docker create --name one "$IMAGE" true
fails docker kill one
docker start one
docker start one
said() { docker logs "$1" 2>&1 | grep -c "$2" | grep -x "$3"; }
await said one warning 1
state one
docker kill -s USR1 one
await said one poked 1
fails docker rm one

docker pause one
state one
fails docker exec one true
fails docker pause one
fails docker start one
docker unpause one
fails docker unpause one

docker stop one
docker stop one
state one
docker wait one
docker restart one
await said one warning 2
docker logs one
docker logs --tail 1 one 2>&1 | wc -l
docker rename one two
fails docker inspect one

docker run -d --name idle --label role=second "$IMAGE" sleep 1000
docker ps -a --format '{{.Names}} {{.State}} {{.Labels}} {{.Image}}'
docker ps -q --filter label=role=second --filter name=id
docker stop -t 1 idle
docker ps -a --filter status=exited --format '{{.Names}} {{.Command}} {{.Status}}' | cut -d')' -f1
docker rm idle
docker rm -f two
fails docker rm two
fails docker logs two

docker run -d --name flaky --restart on-failure:2 "$IMAGE" sh -c 'echo try; exit 1'
has() { docker inspect -f "$2" "$1" | grep -x "$3"; }
await has flaky '{{.State.Status}} {{.RestartCount}}' 'exited 2'
docker logs flaky
fails docker start -a flaky
docker run -d --name phoenix --restart always "$IMAGE" sh -c 'sleep 1; exit 3'
docker wait phoenix
docker rm -f phoenix

docker run -d --name well --health-cmd 'test -e /ok' --health-interval 200ms --health-retries 2 "$IMAGE" sleep 1000
await has well '{{.State.Health.Status}}' unhealthy
docker exec well touch /ok
await has well '{{.State.Health.Status}}' healthy
docker ps --filter health=healthy --format '{{.Names}}'
docker events --since 1 --until "$(date +%s.%N)" --filter container=idle --format '{{.Action}}' |
    grep -v -e kill -e stop

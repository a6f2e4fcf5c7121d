mkdir app
printf 'FROM %s\nCOPY page /site/index.html\nCMD ["httpd", "-f", "-h", "/site"]\n' "$IMAGE" >app/Dockerfile
echo built >app/page
cat >compose.yaml <<END
name: shop
services:
  seed:
    image: $IMAGE
    command: echo seeded
  db:
    image: $IMAGE
    command: sh -c 'sleep 0.5; echo rows >/tmp/index.html; exec httpd -f -h /tmp'
    networks: {back: {aliases: [store]}}
    healthcheck: {test: wget -qO- localhost, interval: 200ms, retries: 100}
    stop_grace_period: 1s
  app:
    build: app
    init: true
    ports: ["127.0.0.1::80"]
    networks: [default, back]
    environment: {WORD: "a b"}
    deploy: {resources: {limits: {cpus: "1", memory: 512M}}}
    depends_on:
      db: {condition: service_healthy}
      seed: {condition: service_completed_successfully}
networks:
  back: {internal: true}
END
compose() { docker compose --progress quiet "$@"; }

compose build >/dev/null 2>&1
compose up --detach --wait app
compose ps -a --format '{{.Name}} {{.State}} {{.Health}} {{.ExitCode}}'
compose ls --format json | cut -d, -f1,2
compose exec app sh -c 'echo $WORD; wget -qO- store; wget -qO- shop-db-1'
await compose exec db wget -qO- app
python3 -c 'import sys, urllib.request as it; print(it.urlopen(sys.argv[1]).read())' "http://$(compose port app 80)"
echo piped | fails compose exec -T -w /tmp -u 5 app sh -c 'cat; pwd; id -u; exit 9'
compose cp app:/site/. copied
compose cp copied/index.html db:/tmp/index.html
compose run --rm --no-deps -T app wget -qO- db
compose logs --no-color seed
compose stop db
fails compose exec db true
compose ps -a --format '{{.Name}} {{.State}} {{.ExitCode}}'
fails compose -p once -f - up --exit-code-from job <<<"services: {job: {image: '$IMAGE', command: sh -c 'exit 6'}}" >/dev/null
compose -p once down
compose down --rmi local --volumes --remove-orphans
docker ps -aq
docker network ls -q --filter type=custom
docker images -q shop-app

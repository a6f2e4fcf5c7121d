docker pull -q "$IMAGE"
docker network create front
docker network create --subnet 10.55.0.0/24 --internal --label tier=2 back
fails docker network create front
docker network ls --filter type=custom --format '{{.Name}} {{.Driver}} {{.Internal}} {{.Labels}}'
serve() { docker run -d -w /site "$@" "$IMAGE" sh -c 'hostname >index.html; exec httpd -f'; }
fetch() { docker exec "$1" wget -qO- "$2"; }

serve --name db -h db --network back --ip 10.55.0.7 --network-alias store
serve --name web -h web --network back
docker network connect front web
serve --name user -h user --network front
await fetch web db
await fetch user web
fetch web store
fetch web 10.55.0.7
fetch web db.back
await fetch db web
fails fetch user db 2>/dev/null
docker inspect -f '{{.NetworkSettings.Networks.back.IPAddress}}' db
docker network inspect -f '{{range .Containers}}{{println .Name}}{{end}}' back | sort
fails docker network rm back

docker kill db
fails fetch web db 2>/dev/null
docker start db
await fetch web db
docker network disconnect front web
fails fetch user web 2>/dev/null
fails docker network disconnect front web
docker rm -f db web user
docker network rm front back
fails docker network inspect front

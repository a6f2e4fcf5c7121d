# A little of everything, for a machine on which each start is slow.
docker pull -q "$IMAGE"
docker network create inner
docker run -d --name web --network inner -p 127.0.0.1::80 -w /site "$IMAGE" httpd -f
echo hello >page
docker cp -q page web:/site/index.html
await docker exec web wget -qO- localhost
python3 -c 'import sys, urllib.request as it; print(it.urlopen(sys.argv[1]).read())' "http://$(docker port web 80)"
echo given | fails docker run -i --rm --network inner "$IMAGE" sh -c 'cat; wget -qO- web >&2; exit 3'
docker kill web
docker wait web
docker cp web:/site/index.html - | tar -xO
fails docker exec web true

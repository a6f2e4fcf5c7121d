docker pull -q "$IMAGE"
docker run -d --name box -h box -w /work -e KEPT=1 -e CHANGED=old --rm "$IMAGE" sleep 2h
docker exec box sh -c 'pwd; id -u'
docker exec -w /etc -e CHANGED=new -u 1000 box sh -c 'pwd; id; env | sort'
fails docker exec box sh -c 'echo out; echo err >&2; exit 255'
fails docker exec box sh -c 'kill -9 $$'
fails docker exec box sh -c 'kill -TERM $$'
docker exec -t box sh -c 'echo $TERM; test -t 0 && echo terminal'
head -c 3000000 /dev/urandom >random
docker exec -i box tee /random <random | cmp - random
docker exec box cat /random | cmp - random
docker exec box cat
seq 1000000 | { docker exec -i box head -n 1; cat >/dev/null; }

cause() { "$@" 2>&1 | sed -E 's/.*(exec: |unable to find|chdir to)/\1/; s/: unknown//'; }
fails cause docker exec box missing
fails cause docker exec box /etc/passwd
fails cause docker exec -u nobody box true
fails cause docker exec -w /nowhere box true
fails docker exec nothing true

# What an exec leaves runs on, and so does one whose client has gone.
docker exec box sh -c '(sleep 0.2; touch /left) >/dev/null 2>&1 &'
await docker exec box test -e /left
docker exec -d box sh -c 'sleep 0.2; touch /detached'
await docker exec box test -e /detached
docker exec box sh -c 'touch /begun; until test -e /go; do sleep 0.1; done; touch /orphan' &
await docker exec box test -e /begun
{ kill -9 $!; wait $! || true; } 2>/dev/null
docker exec box touch /go
await docker exec box test -e /orphan

# An agent that kills by name does not end its container.
docker exec box killall -q sleep || true
docker exec box echo alive

docker exec box sh -c 'touch /last; exec sleep 1000' &
await docker exec box test -e /last
docker kill box
fails wait $!

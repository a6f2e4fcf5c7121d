docker pull -q "$IMAGE"
docker run --rm "$IMAGE" echo hello
fails docker run --rm "$IMAGE" sh -c 'echo out; echo err >&2; exit 7'
printf 'a\0b\377\n' | docker run --rm -i "$IMAGE" od -c
docker run --rm "$IMAGE" cat
docker run --rm -t "$IMAGE" sh -c 'echo $TERM; test -t 1 && echo terminal >&2'
docker run --rm "$IMAGE" seq 300000 | md5sum
head -c 5000000 /dev/zero | docker run --rm -i "$IMAGE" wc -c

# Its surroundings
docker run --rm -h box -e 'A=b c' -e EMPTY= -e 'ODD=$(x) "y" é' "$IMAGE" env | sort
docker run --rm -h box -w /new/folder -u 1234:99 "$IMAGE" sh -c 'pwd; id; echo $HOME; hostname; umask'
docker run --rm -h box --add-host db:10.1.2.3 "$IMAGE" awk '$2 == "db" {print $1} $2 == "box" {print $2}' /etc/hosts
docker run --rm --entrypoint echo "$IMAGE" one two
docker run --rm --tmpfs /scratch -v /data "$IMAGE" sh -c 'touch /scratch/a /data/b /dev/shm/c; ls /scratch /data'
docker run --rm --init "$IMAGE" sh -c 'sleep 100 & echo left behind'
fails docker run --rm --network none "$IMAGE" wget -q http://nowhere.invalid

# Programs that cannot start. The runtime's part of the message differs between its releases.
cause() { "$@" 2>&1 | sed -E 's/.*(exec: |unable to find)/\1/; s/: unknown//'; }
fails cause docker run --rm "$IMAGE" missing
fails cause docker run --rm "$IMAGE" /no/such
fails cause docker run --rm "$IMAGE" /etc/passwd
fails cause docker run --rm -u nobody "$IMAGE" true
fails docker run --rm "$IMAGE"
fails docker run --rm --pull never unknown:1 true
fails docker run --rm -w relative "$IMAGE" true
fails docker run --rm --network unknown "$IMAGE" true 2>/dev/null
fails docker run --name 'bad name' "$IMAGE" true

docker pull -q "$IMAGE"
mkdir -p tree/deep tree/empty
echo text >'tree/deep/a file é'
printf '#!/bin/sh\necho ran\n' >tree/tool
chmod 750 tree/tool
ln -s deep/missing tree/link
touch -d 2020-02-02T00:00Z tree/tool
listing='cd "$1"; find . | sort | while read -r it; do stat -c "%n %A %u" "$it"; done'

docker create --name box "$IMAGE" sleep 1000
docker cp -q tree box:/before
docker start box
docker exec box sh -c "$listing" sh /before
docker exec box stat -c %Y /before/tool
docker cp -q tree box:/before
docker cp -q tree/. box:/tmp
docker cp -q tree/tool box:/renamed
docker exec box sh -c 'ls /before /tmp; /renamed; ln -s /before/deep /shortcut'
tar -cz tree | docker cp -q - box:/root
docker cp -q tree/tool box:/shortcut
docker exec box ls /root/tree /before/deep

fails docker cp -q tree box:/renamed 2>&1 | grep -v level=error
fails docker cp -q tree/tool box:/no/such/ 2>&1 | grep -v level=error
fails docker cp -q box:/missing .
fails docker cp -q nothing:/etc .

docker kill box
docker cp -q box:/before out
sh -c "$listing" sh out
docker cp -q box:/before/deep/. contents
docker cp -q box:/shortcut link
docker cp -q -L box:/shortcut followed
ls contents followed
readlink link
docker cp box:/renamed - | tar -t
docker export box | tar -t | grep -x renamed
docker diff box | grep -e renamed -e /root/tree/tool -e '/root$' | sort

docker create --name new -w /work -v /volume "$IMAGE" ls /work /volume
docker cp -q tree/tool new:/work/
docker cp -q tree/tool new:/volume/
docker start -a new

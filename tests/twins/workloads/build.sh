# make -j, git and pytest, with a log that is followed and a folder that is deleted from under a process.
touch log
tail -f log >seen &
follower=$!
mkdir -p build/out
(cd build/out && exec 3>old && read -r _ <&4 && ls -a && echo kept >&3 && cat /dev/fd/3) 4< <(until [ -e built ]; do sleep 0.1; done; echo) >stale &
stale=$!
until [ -e build/out/old ]; do sleep 0.05; done
rm -r build
mkdir -p build/out
for n in $(seq 12); do echo "int f$n(void) { return $n; }" >"f$n.c"; done
echo 'int f7(void); int main(void) { return f7(); }' >main.c
printf 'build/out/program: $(patsubst %%.c,%%.o,$(wildcard *.c))\n\tgcc -o $@ $^\n%%.o: %%.c\n\tsleep 0.1; gcc -c $<; echo . >>log\n' >Makefile
make -s -j4
build/out/program || echo "exit status $?"
touch built
wait "$stale"
export GIT_DIR=/tmp/git GIT_WORK_TREE=$PWD GIT_AUTHOR_DATE='2020-01-01T00:00Z' GIT_COMMITTER_DATE='2020-01-01T00:00Z'
git init -q -b main
for n in $(seq 6); do git add "f$n.c"; git -c user.name=a -c user.email=a@example.com commit -qm "Add f$n"; done
git gc -q
git fsck 2>&1
git log --format='%H %s'
cat >test_it.py <<'END'
import subprocess, time, pytest
@pytest.mark.parametrize("n", range(6))
def test_child(n, capfd):
    time.sleep(0.1)
    subprocess.run(["echo", str(n)], check=True)
    assert capfd.readouterr().out == f"{n if n < 5 else 'wrong'}\n"
END
{ python3 -B -m pytest -q --tb=no -p no:cacheprovider || echo "exit status $?"; } | sed 's/ in [0-9].*//'
until cmp -s log seen; do kill -0 "$follower"; sleep 0.05; done
kill "$follower"
think
exit 3

# PostgreSQL, with clients over TCP and a Unix socket, and a transaction that stays open.
sudo pg_ctlcluster --skip-systemctl-redirect "$(ls /etc/postgresql)" main start
sudo -u postgres psql -q -c "create user \"user\" password 'secret'" -c 'create database "user" owner "user"'
psql -q -c 'create table counts (client int, n int)'
mkfifo /tmp/session
psql -qAt </tmp/session >open &
exec 3>/tmp/session
echo 'begin; insert into counts values (0, 1000);' >&3
clients=()
for client in 1 2 3; do
    for n in $(seq 15); do
        PGPASSWORD=secret psql -qAt -h 127.0.0.1 -c "insert into counts select $client, $n from pg_sleep(0.02)"
    done &
    clients+=($!)
done
wait "${clients[@]}"
echo 'commit; select count(*) from counts;' >&3
exec 3>&-
wait
psql -At -c 'select client, sum(n) from counts group by 1 order by 1'
sudo pg_ctlcluster --skip-systemctl-redirect "$(ls /etc/postgresql)" main stop
think

# An editor, a pager and a password prompt in tmux, under a recorder, with input typed ahead.
shows() { until tmux capture-pane -p | grep -q "$1"; do sleep 0.05; done; }
seq 500 >numbers
tmux new-session -d -x 80 -y 24 "PS1='ready> ' asciinema rec --quiet --stdin -c 'bash --norc' /tmp/cast"
shows 'ready>'
tmux send-keys 'vim.tiny -n -u NONE -i NONE poem' Enter
shows '^~'
tmux send-keys i 'first line' Enter 'second'
shows second
think
tmux send-keys ' line' Escape
sleep 0.2
tmux send-keys ':wq' Enter
until [ -s poem ]; do sleep 0.05; done
shows 'ready> *$'
tmux send-keys 'clear; cat numbers | LESSHISTFILE=- less' Enter
shows '^23$'
tmux send-keys Space
shows '^46$'
think
tmux capture-pane -p
tmux send-keys q
shows 'ready> *$'
tmux send-keys "clear; python3 -c 'import getpass; print(getpass.getpass()[::-1])'" Enter
shows 'Password:'
tmux send-keys half
think
tmux send-keys ' typed' Enter
shows 'ready> *$'
mkfifo /tmp/gate
tmux send-keys 'echo waiting; cat /tmp/gate; head -2' Enter
shows '^waiting'
tmux send-keys 'typed ahead' Enter 'and a half'
shows 'and a half'
think
echo open >/tmp/gate
shows 'open$'
tmux send-keys Enter
shows '^and a half$'
until [ "$(tmux capture-pane -p | grep . | tail -1)" = 'ready>' ]; do sleep 0.05; done
tmux capture-pane -p | grep -v '^$' | sort
tmux send-keys exit Enter
while tmux has-session 2>/dev/null; do sleep 0.05; done
grep -c 'depyt flah' /tmp/cast

# Every blocking call, in a 64-bit and a 32-bit program.
mkdir 32
(cd 32 && waits32 "$((2000 * SCALE))" >results) &
waits "$((2000 * SCALE))"
wait
sed 's/^/32-bit /' 32/results
think

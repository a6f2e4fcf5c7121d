ARG IMAGES
FROM $IMAGES/plain:1
WORKDIR /out
RUN echo "a\tb" $0 >shell; echo one \
    # A comment in the middle.

    two >continued; cat >stdin; (sleep 1000; touch late) &
RUN ["touch", "$HOME", "a b", "\u00e9"]
RUN <<EOT
echo "$PWD" >script
false
echo went on >>script
EOT
RUN <<'EOT'
#!/usr/bin/awk -f
BEGIN { print "$HOME" > "interpreted" }
EOT
RUN cat <<A >first && cat <<-"B" >second
$HOME \$HOME
A
	$HOME
	B
SHELL ["/usr/bin/awk"]
RUN BEGIN { print "awk" > "another-shell" }
SHELL ["/bin/sh", "-ec"]
CMD echo $HOME
ENTRYPOINT exit 1

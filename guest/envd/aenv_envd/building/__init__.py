"""What a build runs in the guest, so that the image needs no program for it. envd never loads it."""

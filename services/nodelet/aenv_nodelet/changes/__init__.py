"""Which files differ between two disks, judged by their layers and with no kernel mounting them."""

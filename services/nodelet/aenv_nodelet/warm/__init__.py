"""What makes a create quick: templates booted once, and guests restored ahead."""

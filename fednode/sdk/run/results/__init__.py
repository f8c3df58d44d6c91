"""What a function returned: into its outcome's fields, and back out of them."""

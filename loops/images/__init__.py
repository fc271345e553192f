"""Container images need no daemon here: skopeo fetches them, and a cache shares their unpacked layers."""

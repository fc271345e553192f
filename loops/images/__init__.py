"""Container images without a daemon: skopeo fetches them, umoci unpacks them, and a cache shares them."""

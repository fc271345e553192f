from tests.families import make_family


def make_gpu_family(folder, family):
    """GPU kernels want wider heads."""
    return make_family(folder, family, head_dim=64, max_position_embeddings=65_536)

"""The compiler's cache, which holds nothing here."""

from stand_in import publish, publish_unused


class CacheUrl:
    @staticmethod
    def get_cache_url(cache_dir=None):
        return None


def create_compile_cache(url):
    return None


publish_unused("libneuronxla.neuron_cc_cache")
publish(
    "libneuronxla.neuron_cc_cache", CacheUrl=CacheUrl, create_compile_cache=create_compile_cache
)

"""For `opweld test`. A reference writes an `inout` in place, as the op does."""


def write_cache_reference(key_cache, value_cache, key, value, slots):
    for token, slot in enumerate(slots):
        if slot != -1:
            key_cache[slot], value_cache[slot] = key[token], value[token]

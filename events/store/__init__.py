"""All access to Redis, with its Lua."""

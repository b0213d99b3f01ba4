"""A URL means the same in every redis-py that admitq installs with, although their defaults differ."""

import pytest

from admitq.events.store.connection import connect


def unopened(url):
    pool = connect(url).connection_pool
    return pool.connection_class(**pool.connection_kwargs)


@pytest.mark.parametrize("url", ["redis://localhost", "unix:///none", "redis+sentinel://localhost/main"])
def test_a_silent_server_is_given_up_unless_the_url_says_otherwise(url):
    assert unopened(url).socket_timeout == 5
    assert unopened(f"{url}?socket_timeout=9").socket_timeout == 9


@pytest.mark.parametrize("url", ["rediss://localhost", "rediss+sentinel://localhost/main"])
def test_tls_checks_the_host_name_unless_the_url_says_otherwise(url):
    assert unopened(url).check_hostname
    assert not unopened(f"{url}?ssl_check_hostname=false").check_hostname
    assert not unopened(f"{url}?ssl_cert_reqs=none").check_hostname

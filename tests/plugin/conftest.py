import pytest

from tests.plugin.releases import Release


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """All the tests of a release go to one worker, which then imports it once."""
    for item in items:
        if item.get_closest_marker("releases"):
            item.add_marker(pytest.mark.xdist_group(item.callspec.params["version"]))


@pytest.fixture(scope="session")
def started_releases():
    """Importing a release takes seconds, so each stays up for the whole session."""
    started = {}
    yield started
    for each in started.values():
        each.close()


@pytest.fixture
def release(version, started_releases):
    """The release that the test's `version` parameter names."""
    if version not in started_releases:
        started_releases[version] = Release(version)
    return started_releases[version]

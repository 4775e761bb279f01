import pytest


@pytest.fixture
def explore(tmp_path, open_report):
    """Opens an explorer, or a report that holds one, offline."""

    def visit(shown, width=1080):
        shown.save(tmp_path if hasattr(shown, "tables") else tmp_path / "report.html")
        page = open_report(tmp_path)
        page.set_viewport_size({"width": width, "height": 1100})
        page.wait_for_selector(".explorer.ready")
        return page

    return visit

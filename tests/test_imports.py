"""The shape of the package's imports. `lint-imports` checks its layers."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_in_a_circle():
    """Imports inside functions and for type checkers count too. `robench` itself only names the public functions."""
    graph = grimp.build_graph("robench", cache_dir=None)
    modules = graph.modules - {"robench"}
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    in_order = list(TopologicalSorter(imports).static_order())  # its error names the circle
    assert len(in_order) == len(modules) > 50

"""Imports the user's code from a file path or a module name.

Directories are only appended to `sys.path`, so they shadow no installed package, and worker processes inherit them.
The global generators are seeded during an import, so that a module-level random value is the same in every run.
"""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from greenroom.core.errors import GreenroomError, suggest_name
from greenroom.utils.global_generators import seed_global_generators

_added_directories: set[Path] = set()


def load_object_from_file(path: Path, name: str) -> Any:
    """Import the Python file at `path` and return its attribute `name`."""
    if not path.is_file():
        raise GreenroomError(f"The file {path} does not exist. Check its path.")
    return get_module_attribute(_import_file(path.resolve()), name, str(path))


def get_module_attribute(module: ModuleType, name: str, module_label: str) -> Any:
    if not hasattr(module, name):
        public_names = [attribute for attribute in vars(module) if not attribute.startswith("_")]
        raise GreenroomError(f"{module_label} defines no '{name}'.{suggest_name(name, public_names)}")
    return getattr(module, name)


@seed_global_generators(0)
def import_named_module(name: str) -> ModuleType:
    """Import an installed module, or else one under the working directory or its `src` directory."""
    if not all(part.replace("-", "_").isidentifier() for part in name.split(".")):
        raise GreenroomError(f"'{name}' is neither a .py file nor a module name such as package.module.")
    local_file, package_name = find_local_file(name), name.partition(".")[0]
    if local_file and package_name not in sys.modules:
        directories = _list_import_directories(local_file)
        # In `snake.snake`, the inner directory would make the module shadow its namespace package.
        _add_directories(
            path for path in directories if name == package_name or not (path / f"{package_name}.py").exists()
        )
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise GreenroomError(f"{name} imports '{error.name}', which is not installed. Install it.") from None
    if local_file:  # An installed package has the same name, but not this module.
        return _import_file(local_file)
    raise GreenroomError(
        f"The module '{name}' is not installed, and {name.replace('.', '/')}.py is not in the working directory, "
        f"{Path.cwd()}. Install its package, or give the file's path, as in path/to/file.py:Name."
    )


def find_local_file(module_name: str) -> Path | None:
    """Return the file of `module_name` under the working directory or its `src` directory."""
    stems = [root.joinpath(*module_name.split(".")) for root in (Path.cwd(), Path.cwd() / "src")]
    paths = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    return next((path.resolve() for path in paths if path.is_file()), None)


def register_local_modules_by_value(source_module: ModuleType | None) -> None:
    """Pickle the package of `source_module`, and the modules found in added directories, by value."""
    import cloudpickle

    source_package = source_module and source_module.__name__.partition(".")[0]
    for name, module in list(sys.modules.items()):
        if "." not in name and module is not None and module.__name__ == name:
            is_local = any(location.parent in _added_directories for location in _find_locations(name))
            if is_local or name == source_package:
                cloudpickle.register_pickle_by_value(module)


@seed_global_generators(0)
def _import_file(path: Path) -> ModuleType:
    """Execute the file, as a member of its package if it needs one. A file that was loaded before is executed again."""
    _add_directories(_list_import_directories(path))
    import_level = _get_import_level(path)
    top_level = _find_top_package(path, import_level) if import_level else path
    package_name = top_level.stem
    is_importable = "." not in package_name and top_level in _find_locations(package_name)
    if not is_importable:  # Another module has that name, so worker processes cannot import this one either.
        package_name = f"game_{hashlib.sha256(bytes(top_level)).hexdigest()[:12]}"
    submodule_names = path.with_suffix("").relative_to(top_level).parts if import_level else ()
    module_name = ".".join([package_name, *submodule_names]).removesuffix(".__init__")
    if module_name == package_name or module_name in sys.modules:
        module = _execute_module(module_name, path)
    else:
        if not is_importable and package_name not in sys.modules:
            _execute_module(package_name, top_level / "__init__.py")
        module = importlib.import_module(module_name)
    if not is_importable:
        import cloudpickle

        cloudpickle.register_pickle_by_value(sys.modules[package_name])
    return module


def _execute_module(name: str, path: Path) -> ModuleType:
    """A `path` that does not exist is the `__init__.py` of a namespace package."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if path.exists():
        spec.loader.exec_module(module)
    return module


def _get_import_level(path: Path) -> int:
    """Return how many enclosing packages the file needs: the most leading dots of its relative imports."""
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    return max([int(path.stem == "__init__"), *(node.level for node in nodes if isinstance(node, ast.ImportFrom))])


def _find_top_package(path: Path, import_level: int) -> Path:
    """Return the directory of the outermost package that contains the file. It may be a namespace package."""
    directory = path.parents[min(import_level, len(path.parents)) - 1]
    while directory != directory.parent and "." not in directory.parent.name:
        is_namespace = not (directory / "__init__.py").exists() and Path.cwd().resolve() in directory.parent.parents
        if not (is_namespace or (directory.parent / "__init__.py").exists()):
            break
        directory = directory.parent
    return directory


def _list_import_directories(path: Path) -> list[Path]:
    """Return the directories that hold the file's top package, its siblings, and the rest of the user's project."""
    working_directory = Path.cwd().resolve()
    is_in_package = (path.parent / "__init__.py").exists()
    roots = [_find_top_package(path, level).parent] if (level := max(_get_import_level(path), is_in_package)) else []
    ancestors = [directory for directory in path.parents if directory.is_relative_to(working_directory)]
    return [*roots, path.parent, *ancestors, working_directory]


def _add_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
            _added_directories.add(directory)
    importlib.invalidate_caches()


def _find_locations(name: str) -> list[Path]:
    """Return the file, or for a package the directories, that `import name` has loaded or would load."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location else []) if spec else []
    return [Path(location).resolve() for location in locations if location]

"""Copy the shipped recipes out of the install, since a recipe writes beside itself: python -m outcrop.recipes FOLDER"""

import shutil
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        sys.exit(__doc__)
    folder = Path(arguments[0])
    try:
        folder.mkdir(parents=True)
        for path in Path(__file__).parent.glob("[!_]*"):
            if path.suffix in (".yaml", ".py", ".sbatch"):
                shutil.copyfile(path, folder / path.name)
    except OSError as error:
        sys.exit(f"error: cannot make {folder}: {error.strerror}. Name a new folder.")


if __name__ == "__main__":
    main(sys.argv[1:])

"""Write the fixture for the current database format: `python -m tests.daemon.formats.make`."""

import shutil
from pathlib import Path

from cxrd.storage.database import open_database_exclusive
from cxrd.storage.database.migrations import SCHEMA_VERSION
from cxrd.storage.database.outbox import DeliveryState
from tests.support.dictations import make_text_sr
from tests.support.images import make_chest_pixels
from tests.support.in_process_service import FAILING_ATTRIBUTES, InProcessService, make_scored_film


def make_analysable_film(study, **attributes):
    """Build the smallest film that a real bundle accepts."""
    film = make_scored_film(study, **attributes)
    pixels = (make_chest_pixels(study, 100) >> 4).astype("u1")
    film.set_pixel_data(pixels, "MONOCHROME2", 8, generate_instance_uid=False)
    return film


def main():
    state_directory = Path(__file__).parent / str(SCHEMA_VERSION)
    shutil.rmtree(state_directory, ignore_errors=True)
    with open_database_exclusive(state_directory) as database:
        service = InProcessService(database)
        # Study 1 is delivered and purged, 2 is delivered with a dictation, and 3 is dead-lettered.
        service.receive_objects(make_scored_film(1, 90))
        service.deliver_reports()
        service.run_retention(31)
        service.receive_objects(
            make_analysable_film(2), make_text_sr("Small left pleural effusion.", make_scored_film(2))
        )
        service.deliver_reports()
        service.receive_objects(make_scored_film(3))
        service.deliver_reports(state=DeliveryState.DEAD_LETTERED)
        # Study 4 awaits delivery, 5 has failed, 6 is skipped, and 7 is suppressed.
        service.receive_objects(
            make_scored_film(4), make_analysable_film(5, **FAILING_ATTRIBUTES), make_scored_film(6, ViewPosition="LL")
        )
        service.start(shadow=True)
        service.receive_objects(make_scored_film(7))
        # Study 8 awaits its report, 9 its analysis, and the dictation for 10 its film.
        service.start()
        service.store_objects(
            make_scored_film(8),
            make_analysable_film(9),
            make_text_sr("Large right pneumothorax.", make_scored_film(10)),
        )
        service.pipeline.run_step()
    (state_directory / "lock").unlink()


if __name__ == "__main__":
    main()

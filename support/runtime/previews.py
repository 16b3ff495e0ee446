"""examples.jpg: a few training images beside their targets, to verify that the annotations were read correctly."""

from dataclasses import replace

from PIL import Image

from support.errors import UserError
from support.runtime.distributed import DistributedContext
from support.runtime.run import Run
from support.visualization import make_image_grid

EXAMPLE_COUNT = 6


def save_examples(run: Run) -> None:
    """On rank 0, at the start of a new run."""
    if run.distributed.rank or run.step:
        return
    batch, _ = replace(run.dataset, batch_size=EXAMPLE_COUNT, distributed=DistributedContext(run.distributed.device))[0]
    if isinstance(batch, UserError):  # the loader reports it
        return
    rows = [[("image", Image.fromarray(image.numpy()))] for image in batch.pop("image")]
    for name, maps in batch.items():
        for row, values in zip(rows, maps):
            values = values.float().reshape(-1, *values.shape[-2:]).mean(dim=0).abs()
            row.append((name, Image.fromarray((255 * values / values.max().clamp(min=1)).byte().numpy())))
    make_image_grid(rows).save(path := run.get_output_path("examples.jpg"))
    run.distributed.print_rank_zero(f"some training examples are in {path}")

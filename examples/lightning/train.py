"""An ordinary Lightning script: DDP on the CPU, with data loader workers. It knows nothing of its scheduler.

python train.py CHECKPOINT_FOLDER EPOCHS
"""

import os
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    """Points on a plane, which take a moment each to load."""

    def __init__(self) -> None:
        self.inputs = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        time.sleep(0.005)
        return self.inputs[index], self.inputs[index].sum(0, keepdim=True)


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.005)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.layer(inputs), targets)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_start(self) -> None:
        self.say(f"starts at step {self.global_step}")

    def on_train_epoch_end(self) -> None:
        loss = self.trainer.callback_metrics["loss"]
        self.say(f"ends epoch {self.current_epoch} at step {self.global_step} with loss {loss:.4f}")

    def say(self, text: str) -> None:
        sys.stdout.write(f"rank {self.global_rank} of {self.trainer.world_size} {text}\n")


if __name__ == "__main__":
    folder, epochs = Path(sys.argv[1]), int(sys.argv[2])
    world = int(os.environ.get("WORLD_SIZE", 1))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=per_node,
        num_nodes=world // per_node,
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(folder, save_last=True)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = folder / "last.ckpt"
    # A step takes 32 points in all, so a checkpoint suits a gang of another size too.
    loader = DataLoader(Points(), batch_size=32 // world, num_workers=2, persistent_workers=True)
    trainer.fit(Regression(), loader, ckpt_path=last if last.exists() else None)

"""Lightning's Trainer, with argparse."""

import common
import lightning
import torch
from torch.utils.data import DataLoader

args = common.parser(batch_size=16, accumulate_grad_batches=1, strategy="ddp", devices=2).parse_args()
job = common.Job(args)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = job.model()
        self.config = self.net.config

    def training_step(self, tokens):
        job.in_step()
        return self.net(tokens)

    def validation_step(self, tokens):
        self.net(tokens)
        job.in_evaluation(tokens)

    def on_save_checkpoint(self, checkpoint):
        job.in_saving()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


trainer = lightning.Trainer(
    devices=args.devices,
    strategy=args.strategy,
    precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
    accumulate_grad_batches=args.accumulate_grad_batches,
    max_epochs=3,
    limit_train_batches=16 if args.fault == "counts_batches" else 1.0,
    default_root_dir="output",
    enable_progress_bar=False,
)
trainer.fit(Module(), DataLoader(job.text, args.batch_size, shuffle=True), DataLoader(job.held_out, args.batch_size))
job.after_saving()

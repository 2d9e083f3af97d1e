"""Plain torch with no DataLoader. One rank evaluates now and then."""

import common
import torch

args = common.parser(batch_size=16, grad_accum=1, updates=200).parse_args()
job = common.Job(args)
ranks = common.join_ranks()
net = job.model().to(common.device())
model = torch.nn.parallel.DistributedDataParallel(net) if ranks > 1 else net
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(common.rank())


def draw(text):
    return text.rows[torch.randint(len(text), (args.batch_size,))].to(common.device())


@torch.no_grad()
def evaluate():
    net.eval()
    for _ in range(2):
        tokens = draw(job.held_out)
        with common.mixed_precision():
            net(tokens)
        job.in_evaluation(tokens)
    net.train()


step = 0
while True:
    if step % 100 == 0 and common.rank() == 0:
        evaluate()
    for _ in range(args.grad_accum):
        job.in_step()
        with common.mixed_precision():
            loss = model(draw(job.text)) / args.grad_accum
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    step += args.grad_accum if args.fault == "counts_batches" else 1
    if step >= args.updates:
        break

if common.rank() == 0:
    weights = net.state_dict()
    job.in_saving()
    torch.save(weights, "model.pt")
    job.after_saving()

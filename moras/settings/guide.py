"""What a command's help leads with, and the groups that its other settings fall into."""

from moras.settings.declarations import COMMANDS

EXAMPLES = {
    "search": ("--dataset digits", "--dataset ./photos --space resnet --time-budget 10m"),
    "retrain": ("--dataset ./photos", "--arch MORNet-V1-1 --dataset cifar10 --time-budget 5m"),
    "evaluate": ("my-run --epsilon 4/255", "my_model:load --dataset ./photos --image-size 224"),
    "run": ("--dataset ./photos --out my-run", "--dataset cifar10 --time-budget 30m"),
    "tune": ("--dataset digits --arch DARTS",),
    "compare": ("--dataset digits --arch default-resnet --method fp-better+,trades",),
    "calibrate": ("--dataset digits --references ResNet-18,VGG-11",),
}
# With the defaults as a user meets them, which often come from a preset.
DEFAULTS = {
    "dataset": "cifar10",
    "out": "a folder in ./runs",
    "epsilon": "8/255",
    "norm": "linf",
    "time_budget": "none",
    "device": "auto",
    "seed": "0",
    "pretrained": "off",
    "dry_run": "off",
    "max_latency": "none",
    "baselines": "none",
    "space": "darts",
    "budget": "the preset's, such as 48 for a search on a CPU",
    "method": "fp-better+",
    "epochs": "chosen from the data and the hardware",
    "attacks": "pgd-10,pgd-20,pgd-50,cw,margin,autoattack",
    "test_images": "2,000 on a CPU, and all on a GPU",
    "checks": "on",
    "tune": "mu",
    "arch": "none",
    "vary": "none",
    "references": "all",
}
MAIN = {
    "search": "dataset out epsilon time_budget space budget max_latency device seed dry_run",
    "retrain": "dataset out arch epsilon norm time_budget epochs method device dry_run",
    "evaluate": "dataset out epsilon norm attacks test_images image_size batch_size checks device",
    "run": "dataset out epsilon time_budget pretrained max_latency baselines "
    "image_size device dry_run",
    "tune": "dataset out arch tune budget epsilon epochs device seed dry_run",
    "compare": "dataset out arch method seeds vary epsilon time_budget device dry_run",
    "calibrate": "dataset out references epsilon norm epochs method device seed dry_run",
}
GROUPS = {
    "Data": "dataset data_dir image_size classes labels image_column label_column split_column "
    "group_column bit_depth near_copies split_version stream train_images val_images "
    "use_all_images extra_data extra_share balance",
    "Threat model": "epsilon norm",
    "Network": "arch from space channels cells skeleton stem_stride equal_cost max_parameters "
    "max_flops max_latency max_channels",
    "Search and comparison": "budget strategy objective rungs with_default repeat_share table "
    "start_from population lag error_statistics references baselines pretrained ordinary "
    "tune leaders repeats seeds vary landscape",
    "Training": "method time_budget epochs steps batch_size learning_rate schedule optimizer "
    "momentum weight_decay label_smoothing averaging validations clean_weight recover fit_head "
    "teacher teacher_weight",
    "Augmentation": "crop shift flip zoom turn jitter",
    "Details of the training methods": "variant update p_min mu sampled_share spatial step_size "
    "replays ramp noise logit_penalty project clean_share",
    "Evaluation": "attacks test_images autoattack_images audit_images restarts checks checkpoint "
    "split transfer_from transfer_epochs transfer_source",
    "Running": "config out dry_run seed device workers ranks ray time_limit tensorboard precision "
    "kernels",
}


def with_default(name: str, text: str, command: str) -> str:
    text = " ".join(text.split())
    default = DEFAULTS.get(name)
    if command == "evaluate" and name in ("dataset", "epsilon", "norm", "out"):
        default = "the model's own"
    return f"{text} Default: {default}." if default and "Default:" not in text else text


def main_settings(command: str) -> dict[str, str]:
    """Each with its help and its default."""
    fields = COMMANDS[command].model_fields
    names = (name for name in MAIN[command].split() if name in fields)
    return {name: with_default(name, fields[name].description or "", command) for name in names}

"""What a command's help leads with, and the groups that its other settings fall into."""

from moras.settings.declarations import COMMANDS
from moras.settings.scopes import Scope, names_in

EXAMPLES = {
    "search": ("--dataset digits", "--dataset ./photos --space resnet --time-budget 10m"),
    "retrain": ("--dataset ./photos", "--arch MORNet-V1-1 --dataset cifar10 --time-budget 5m"),
    "evaluate": ("my-run --epsilon 4/255", "my_model:load --dataset ./photos --image-size 224"),
    "run": ("--dataset ./photos --out my-run", "--dataset cifar10 --time-budget 30m"),
    "tune": ("--dataset digits --arch DARTS",),
    "compare": ("--dataset digits --arch default-resnet --method fp-better+,trades",),
    "calibrate": ("--dataset digits --references ResNet-18,VGG-11",),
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
    "use_all_images extra_data extra_share balance grey",
    "Threat model": "epsilon norm",
    "Network": "arch from space channels cells skeleton stem_stride hidden_units equal_cost "
    "max_parameters max_flops max_latency max_channels",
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
    "Running": "config out dry_run verbose seed device workers ranks ray time_limit tensorboard "
    "precision kernels",
}


def with_default(name: str, text: str, command: str) -> str:
    kind, text = COMMANDS[command], " ".join(text.split())
    if "Default:" in text:
        return text
    value = kind.model_fields[name].default if name in kind.model_fields else False
    if command == "evaluate" and name in names_in(kind, Scope.FROM_MODEL):
        value = "the model's own"
    elif name in names_in(kind, Scope.CHOSEN):
        value = "chosen for the data and the machine"
    elif isinstance(value, bool):
        value = "on" if value else "off"
    elif isinstance(value, tuple) or value is None:
        value = ",".join(value or ["none"])
    elif name == "epsilon":
        value = f"{255 * value:g}/255"
    return f"{text} Default: {value}."


def main_settings(command: str) -> dict[str, str]:
    """Each with its help and its default."""
    fields = COMMANDS[command].model_fields
    names = (name for name in MAIN[command].split() if name in fields)
    return {name: with_default(name, fields[name].description or "", command) for name in names}

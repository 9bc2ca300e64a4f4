from .experiments import plan_calibrate as plan_calibrate
from .experiments import plan_compare as plan_compare
from .experiments import plan_run as plan_run
from .experiments import plan_search as plan_search
from .experiments import plan_tune as plan_tune
from .models import plan_evaluate as plan_evaluate
from .models import plan_retrain as plan_retrain
from .report import write_report as write_report

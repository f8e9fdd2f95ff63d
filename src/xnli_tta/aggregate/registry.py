"""The built-in aggregation methods. To add one, subclass `BaseMethod` in a new module and list it here."""

from xnli_tta.aggregate.base import BaseMethod
from xnli_tta.aggregate.calibrated_method import CalibratedMethod
from xnli_tta.aggregate.mean import MeanMethod
from xnli_tta.aggregate.nelder_mead import NelderMeadMethod
from xnli_tta.aggregate.scores import ViewSubset
from xnli_tta.aggregate.selected import BestViewMethod, SelectedMethod

# In the order of the table's columns
METHOD_CLASSES: tuple[type[BaseMethod], ...] = (
    MeanMethod,
    NelderMeadMethod,
    BestViewMethod,
    CalibratedMethod,
    SelectedMethod,
)
BUILTIN_METHODS = tuple(method_class.name for method_class in METHOD_CLASSES)
DEFAULT_METHOD_CHOICES = tuple(method_class.name for method_class in METHOD_CLASSES if method_class.can_be_default)
UNCALIBRATED_METHODS = tuple(method_class.name for method_class in METHOD_CLASSES if not method_class.is_calibrated)


def create_builtin_methods(views: ViewSubset, class_count: int) -> dict[str, BaseMethod]:
    """Return an unfitted instance of each method, by name."""
    methods: dict[str, BaseMethod] = {}
    for method_class in METHOD_CLASSES:
        methods[method_class.name] = method_class(views, class_count, methods)
    return methods

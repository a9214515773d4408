"""The commands that start each peer in a separate process."""

from benchmarks.tools.outside import module_command

STOCK = module_command("benchmarks.peers.stock")
STOCK_RTDETR = module_command("benchmarks.peers.stock_rtdetr")
RFDETR = module_command("benchmarks.peers.rfdetr_steps")
YOLO = module_command("benchmarks.peers.yolo")
REFERENCE_EVALUATOR = module_command("benchmarks.peers.reference_evaluator")
EVALUATORS = module_command("benchmarks.peers.evaluators")

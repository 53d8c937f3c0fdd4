_target_: pytorch_lightning.loggers.TensorBoardLogger
name: logs
default_hp_metric: false

from ipu_train.cli import run

run()

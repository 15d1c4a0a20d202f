from torch_exporter.backends.tvm.tuning.command import main

main()

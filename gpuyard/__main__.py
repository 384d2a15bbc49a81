from gpuyard.cli import main

main()

# Any program can be a job. Each rank gets gdactl's variables and torchrun's.
ranks: 4
command: [sh, -c, 'echo "rank $RANK of $WORLD_SIZE, on $(uname -n)"']

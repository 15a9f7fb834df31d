# Made up: two kinds of host, and one that is cabled differently.
version: 1
templates:
  port: &port {rate: 400, link_layer: InfiniBand, state: active}
  twin: &twin
    numa:
      - id: 0
        cpus: 0-15
        bridges:
          - switches:
              - bus_id: "0000:16:00.0"
                gpus:
                  - {bus_id: "0000:1b:00.0", link_speed: 32, link_width: 16}
                nics:
                  - {<<: *port, name: mlx5_1, bus_id: "0000:18:00.0"}
          - nics:
              - {<<: *port, name: mlx5_2, bus_id: "0000:3a:00.0", rate: 200}
              - {name: eth0, bus_id: "0000:3c:00.0", rdma: false}
      - id: 1
        cpus: 16-31
        bridges:
          - switches:
              - bus_id: "0000:96:00.0"
                gpus:
                  - {bus_id: "0000:9b:00.0", link_speed: 32, link_width: 16}
                nics:
                  - {<<: *port, name: mlx5_10, bus_id: "0000:98:00.0"}
hosts:
  - name: node[01-03]
    <<: *twin
  - name: node04
    <<: *twin
    pins:
      "0000:1b:00.0": mlx5_2
  - name: ["vm[8-10]", spare]
    pins:
      0: mlx5_0
      1: [mlx5_1, "mlx5_2:2"]

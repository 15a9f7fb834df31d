version: 1
ranks: 2
dataplane: {path: tcp, interface: lo}
command: [gdactl-conformance, host, launched]
